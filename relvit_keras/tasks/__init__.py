"""All that differs between recognising labels and answering questions.

Importing a task loads no backend, so Keras is imported only where a method needs it.
"""
