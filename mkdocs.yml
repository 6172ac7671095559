site_name: lightning_lm
site_description: Language-model research on PyTorch Lightning
use_directory_urls: false  # So that the site also works from the disk.
theme:
  name: material
  font: false  # No request to a third party.
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As GitHub makes anchors.
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - Start here: index.md
  - Walk-throughs:
      - From a question to a figure: walkthroughs/sweep.md
      - Audit a model: walkthroughs/audit.md
      - Tune, then evaluate: walkthroughs/tune.md
      - Edit facts: walkthroughs/edit.md
      - Convert a model to diffusion: walkthroughs/diffusion.md
      - Draw and caption images: walkthroughs/images.md
      - Defer to a large model: walkthroughs/defer.md
      - A callback in your project: walkthroughs/callback.md
      - Train your own workflow: walkthroughs/workflow.md
      - Move to a cluster: walkthroughs/cluster.md
  - Workflows:
      - memorization.md
      - audit.md
      - masked-diffusion.md
      - block-diffusion.md
      - text-and-images.md
      - distance-head.md
      - decisions.md
      - instruction-tuning.md
      - mass-editing.md
      - editing.md
      - extending.md
  - Measuring:
      - evaluation.md
      - mmlu.md
      - sample-quality.md
      - callbacks.md
  - Data and runs:
      - data-sources.md
      - data.md
      - runs.md
      - sweeps.md
      - resuming.md
      - pruning.md
  - Hardware:
      - devices.md
      - cluster.md
      - estimate.md
      - evaluation-memory.md
      - performance.md
  - API reference:
      - reference/workflows.md
      - reference/functions.md
      - reference/callbacks.md
      - reference/extending.md
  - development.md
