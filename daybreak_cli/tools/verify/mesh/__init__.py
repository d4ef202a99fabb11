"""Implements the checks of `daybreak verify` that need a running mesh.

`remote` checks a live mesh for `--url`. `release` runs the stages of `--release`, on meshes that `child`
starts, and ends with `fault_injection`. Both run the consistency `checks`, through `admin_client`.
"""
