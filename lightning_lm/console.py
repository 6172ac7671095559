"""What a run tells its user, once however many ranks there are."""

from lightning.pytorch.utilities import rank_zero_only

from lightning_lm.console_capture import uncaptured


@rank_zero_only
def say(*lines: str) -> None:
    with uncaptured():
        for line in lines:
            print(line, flush=True)
