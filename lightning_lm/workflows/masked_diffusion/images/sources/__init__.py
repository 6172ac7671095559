"""The layouts in which people keep images with texts, and the catalog of what such a source holds."""
