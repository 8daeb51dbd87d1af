"""Settings, runs, an optimizer, and the helpers for a script that calls `fit` itself.

`__init__.pyi` lists the public names, which load on first use.
"""

from relvit_keras._lazy import attach

__getattr__, __dir__ = attach(__name__, __file__)
