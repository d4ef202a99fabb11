"""Implements `daybreak verify`, which checks that Daybreak computes a model correctly.

`model` compares a model with a reference implementation inside this process, and `mesh` checks running
servers. `local` calls both for `daybreak verify MODEL`. The checks fill in a `report`, which `run` prints and
`page` writes as HTML.
"""
