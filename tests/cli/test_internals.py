"""An override of a private method does nothing once the library has renamed it."""

import pytest
from lightning import Trainer

from lightning_lm.cli import internals


@pytest.mark.parametrize("kind", [internals.Parser, internals.ExtensibleCLI, internals.StepProgressBar])
def test_each_private_method_overrides_one_of_the_library(kind):
    private = [name for name, value in vars(kind).items() if name[0] == "_" and name[1] != "_" and callable(value)]
    assert private and all(callable(getattr(kind.__base__, name, None)) for name in private)


def test_a_parsers_options_are_listed():
    parser, fit = internals.Parser(), internals.Parser()
    fit.add_lightning_class_args(Trainer, "trainer")
    internals.route_callback_options(fit)
    parser.add_subcommands().add_subcommand("fit", fit)
    assert {"trainer.max_steps", internals.CALLBACKS} <= internals.option_names(parser)
