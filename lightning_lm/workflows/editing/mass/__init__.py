"""One call of `lightning_lm.edit`: the model under edit, its damage, and the folder and page that it leaves."""
