"""Pictures of a graph: the page of `explain --html`, and a Symbol in a notebook.

`cards` says what is known of each node, `folding` finds what repeats, `layout` places it, `svg`
draws it, and `page` puts the drawings into one file. The browser lays nothing out.
"""

from fusion_backend.drawing.page import figure, page

__all__ = ["figure", "page"]
