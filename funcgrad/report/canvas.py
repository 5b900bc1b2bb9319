"""The figure that every plot draws on. Importing this module needs matplotlib."""

from io import BytesIO

from matplotlib.figure import Figure


class Canvas(Figure):
    """Shows itself in a notebook without pyplot, which would keep it alive and pick a backend."""

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()
