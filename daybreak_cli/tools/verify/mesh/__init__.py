"""Implements the checks of `daybreak verify` that need a running mesh (a gateway and its workers).

`remote` checks an existing deployment, for `--url`. `release` runs the stages of `--release` on deployments
that `child` starts, and ends with `fault_injection`. `remote` and `release` both use `checks` to test that
replies are consistent, and send their requests through `admin_client`.
"""
