"""Opens each tutorial with a link to its notebook, and the commands that run it."""

import json

NOTICE = """
````{{container}} notebook
{{download}}`Download {name} <{name}>`, or open it in a {{doc}}`clone </guides/installing>`:

```console
$ pip install ".[notebooks]"
$ jupyter lab tutorials/{name}
```
````
"""


def add_notice(app, docname, source):
    path = app.env.doc2path(docname)
    if path.suffix == ".ipynb":
        notebook = json.loads(source[0])
        opening = notebook["cells"][0]
        title, _, rest = "".join(opening["source"]).partition("\n")
        opening["source"] = "\n".join([title, NOTICE.format(name=path.name), rest])
        source[0] = json.dumps(notebook)


def setup(app):
    app.connect("source-read", add_notice)
    return {"parallel_read_safe": True}
