from typing import NamedTuple

PASSED, FAILED = "ok", "FAILED"

Row = tuple[str, ...]


class Table(NamedTuple):
    title: str
    header: Row
    rows: list[Row]

    def failures(self) -> int:
        return sum(map(failed, self.rows))

    def __str__(self) -> str:
        cells = [[" ".join(cell.replace("|", "/").split()) for cell in row] for row in (self.header, *self.rows)]
        # The last column may be long, and pads nothing.
        widths = [*(max(map(len, column)) for column in list(zip(*cells))[:-1]), 0]
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
        rule = f"|{'|'.join('-' * (max(width, 1) + 2) for width in widths)}|"
        return "\n".join(["", f"### {self.title}", "", lines[0], rule, *lines[1:]])


def failed(row: Row) -> bool:
    return any(cell.startswith(FAILED) for cell in row)


def failure(error: Exception) -> str:
    return f"{FAILED}: {type(error).__name__}: {error}"
