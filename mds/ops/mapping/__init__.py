"""`map`: a user's function on each batch, in any process, with results that outlive a kill."""

from typing import Literal, TypeAlias

Resume: TypeAlias = bool | Literal["force"]
