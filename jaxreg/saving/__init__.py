"""Models as files: an archive of plain records, with one translation for each kind of model."""
