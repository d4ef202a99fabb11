"""Decides who may call the gateway, and which requests are served when.

Start with `controller`, which applies the four limits in order. `tenants` maps API keys to tenants. The other
modules hold the state behind the limits. `tenant_limiter` counts open requests and their threads, `queue`
holds the waiting and running sequences, `quotas` keeps the per-minute token buckets, and `metering` charges
one request to those buckets as its reply grows.
"""
