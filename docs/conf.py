"""Sphinx configuration. The directives of this site are in _ext/."""

import doctest
import logging
import sys
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_ext"))
# Otherwise the theme's highlighter turns on every library's INFO messages.
logging.basicConfig(level=logging.WARNING)

project = "jaxreg"
release = metadata.version("jaxreg")
# Not en_GB, whose translations lack a plural, which stops the search with a script error.
language = "en"

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "sphinx-mathjax-offline",
    "code_links",
    "drawings",
    "notebooks",
    "page_checks",
    "ratios",
    "search_terms",
]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
nitpicky = True
# The site builds offline, so other projects' names stay unlinked.
nitpick_ignore_regex = [("py:.*", r"(jax|optax|numpy|pandas|polars|matplotlib|sklearn)\..*")]

myst_enable_extensions = ["deflist", "dollarmath"]
myst_heading_anchors = 3

nb_execution_mode = "force"
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 600
nb_output_stderr = "error"
nb_merge_streams = True

autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_attr_annotations = False
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False

# Sphinx's default would also ignore the messages of exceptions.
doctest_default_flags = doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1
doctest_show_successes = False
# Each page starts as a reader's session does, in JAX's default precision.
doctest_global_setup = """
__import__("jax").config.update("jax_enable_x64", False)
__import__("warnings").simplefilter("error")
__import__("warnings").filterwarnings("ignore", "'C' was deprecated")  # in scikit-learn 1.10
"""
# Each compiled program maps memory many times, and Linux aborts a process at 65,530 maps.
doctest_global_cleanup = """
_maps = __import__("pathlib").Path("/proc/self/maps")
if _maps.exists() and len(_maps.read_bytes().splitlines()) > 30_000:
    __import__("jax").clear_caches()
__import__("warnings").simplefilter("default")
__import__("matplotlib.pyplot").pyplot.close("all")
"""

html_theme = "furo"
html_title = "jaxreg"
html_theme_options = {"light_css_variables": {"code-font-size": "0.73rem"}}
pygments_dark_style = "github-dark"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_js_files = ["search.js"]
html_show_copyright = False
html_copy_source = False
copybutton_prompt_text = r">>> |\.\.\. ?|\$ "
copybutton_prompt_is_regexp = True
