"""Sphinx's settings, for `make docs`."""

import lightning_sched

project = "lightning_sched"
release = lightning_sched.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_typehints = "none"  # the docstrings say in words what each argument takes
autodoc_inherit_docstrings = False

html_theme = "furo"
html_show_copyright = False
