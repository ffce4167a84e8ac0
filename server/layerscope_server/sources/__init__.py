"""From what a user writes as a SOURCE to the recordings that it stands for, wherever they are."""
