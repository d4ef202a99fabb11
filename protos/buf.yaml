version: v2
lint:
  use:
    - STANDARD
  except:
    # Services are named for what they do: daybreak.v1.Inference.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
