"""Models that are called on texts. Running one needs the `tokenizers` library, and no torch.

tokens.py   from texts to ids, cut as the model's own library cuts them
padding.py  from ids to the graph's rectangles
model.py    the FusedModel that does both
names.py    what names a model on the hub or in a folder
hub.py      such a model, as sentence-transformers reads it, made ready for capture
"""
