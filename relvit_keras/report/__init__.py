"""A run's HTML report, and its plots. Each `plot_` function returns a Matplotlib figure.

`__init__.pyi` lists the public names, which load on first use.
"""

from relvit_keras._lazy import attach

__getattr__, __dir__ = attach(__name__, __file__)
