apiVersion: v2
name: daybreak
description: An LLM inference server with disaggregated prefill and decode, with one workload for each role
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
