"""A set whose every piece of text tries to be markup, or to steer a terminal."""

import numpy as np

import mds

MARKUP = "\"'><script>alert(1)</script>[/bold]:smile:"
TEXT = f"\x1b[2J\x9b\u202e\n{MARKUP}"
FILE_NAME = "\x1b[2J[red]<img src=x onerror=alert(1)>.mds"


def hostile():
    return mds.MultiDataSet(
        features={
            f"a{TEXT}": mds.Field(np.array([[TEXT]] * 4), pad_value=TEXT),
            f"b{TEXT}": np.full((4, 3, 3), np.nan),
        },
        labels={f"c{TEXT}": mds.Field([0, 0, 1, 1], classes=[TEXT, "</style>"]), "d": [TEXT] * 4},
        metadata=[{TEXT: TEXT}] * 4,
        attrs={TEXT: TEXT},
    )
