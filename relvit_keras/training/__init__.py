"""What a script needs around `fit`: settings, an optimizer, and a run folder.

`__init__.pyi` lists the public names, which load on first use.
"""

from relvit_keras._lazy import attach

__getattr__, __dir__ = attach(__name__, __file__)
