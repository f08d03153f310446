"""The `drawing` directive: runs a function of figures/ while the site is built."""

import inspect
import os
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
from docutils import nodes
from sphinx.util.docutils import SphinxDirective

FIGURES = Path(__file__).parents[1] / "figures"


class Drawing(SphinxDirective):
    """Calls `module.function` with one Axes per parameter. The content is the caption.

    Each panel is an image of its own, so that panels stack on a narrow screen.
    """

    required_arguments = 1
    has_content = True

    def run(self):
        self.assert_has_content()
        if not self.config.render_drawings:
            return []
        module, name = self.arguments[0].split(".")
        script = FIGURES / f"{module}.py"
        self.env.note_dependency(script)
        text, messages = self.parse_inline("\n".join(self.content), lineno=self.lineno)
        caption = nodes.caption("", "", *text)
        with jax.enable_x64(True), plt.style.context(FIGURES / "site.mplstyle"):
            draw = runpy.run_path(str(script))[name]
            images = [nodes.image(uri=uri, alt=caption.astext()) for uri in self.render(draw)]
        figure = nodes.figure("", *images, caption, classes=["drawing"])
        code = inspect.getsource(draw)
        return [
            figure,
            nodes.raw("", "<details><summary>Code of the figure</summary>", format="html"),
            nodes.literal_block(code, code, language="python"),
            nodes.raw("", "</details>", format="html"),
            *messages,
        ]

    def render(self, draw):
        panels = inspect.signature(draw).parameters
        size = (5.6, 3.4) if len(panels) == 1 else (3.7, 3.2)
        axes = [plt.subplots(figsize=size)[1] for _ in panels]
        draw(*axes)
        folder = self.env.doctreedir / "drawings"
        folder.mkdir(parents=True, exist_ok=True)
        for panel, ax in zip(panels, axes, strict=True):
            path = folder / f"{self.arguments[0]}.{panel}.svg"
            ax.figure.savefig(path)
            plt.close(ax.figure)
            yield "/" + Path(os.path.relpath(path, self.env.srcdir)).as_posix()


def setup(app):
    plt.switch_backend("agg")
    app.add_config_value("render_drawings", True, "env", bool)
    app.add_directive("drawing", Drawing)
    return {"parallel_read_safe": False}
