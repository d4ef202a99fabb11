version: v2
lint:
  use:
    - STANDARD
  except:
    # Services are named for what they do: daybreak.v1.Inference.
    - SERVICE_SUFFIX
  ignore_only:
    # The prefill and decode services speak one protocol, and so share its two messages.
    RPC_REQUEST_RESPONSE_UNIQUE: &worker_services
      - daybreak/v1/decode.proto
      - daybreak/v1/prefill.proto
    RPC_REQUEST_STANDARD_NAME: *worker_services
    RPC_RESPONSE_STANDARD_NAME: *worker_services
breaking:
  use:
    - FILE
