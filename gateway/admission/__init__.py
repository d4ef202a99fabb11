"""Decides who may call the gateway, and which requests are served when.

Start with `controller`, which applies the four limits in order. `tenants` maps API keys to tenants. The other
modules hold the state behind the limits: `tenant_limiter` the open requests and their threads, `queue` the
waiting and running choices, `quotas` the per-minute token buckets, and `metering` one request's payments.
"""
