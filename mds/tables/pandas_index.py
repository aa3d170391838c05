"""What pandas says of its index, in the metadata of a table that it wrote."""

import json
import re
from collections.abc import Mapping, Sequence


class PandasIndex:
    """An index with a name is data. Any other only numbers the rows."""

    def __init__(
        self, columns: Sequence[str], metadata: Mapping[bytes, bytes], length: int | None
    ) -> None:
        levels = json.loads(metadata.get(b"pandas", "{}")).get("index_columns", ())
        stored = (level for level in levels if isinstance(level, str))
        self.unnamed = {name for name in stored if re.fullmatch(r"__index_level_\d+__", name)}
        self.ranges: dict[str, range] = {}
        """Evenly spaced integers are not stored as a column."""
        self.lost: list[str] = []
        """Such ranges that are not known to fit the rows, as in a slice of the table."""
        for level in levels:
            if (
                isinstance(level, dict)
                and level["name"] is not None
                and level["name"] not in columns
            ):
                numbers = range(level["start"], level["stop"], level["step"])
                if len(numbers) == length:
                    self.ranges[str(level["name"])] = numbers
                else:
                    self.lost.append(str(level["name"]))
