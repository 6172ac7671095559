"""What a run tells its user, once however many ranks there are."""

from lightning.pytorch.utilities import rank_zero_only


@rank_zero_only
def say(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)
