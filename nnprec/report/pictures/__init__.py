"""A page's pictures, as SVG. Only these files need matplotlib."""
