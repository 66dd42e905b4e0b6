version: v2
breaking:
  use:
    - FILE
lint:
  use:
    - STANDARD
  except:
    # Services are named for what they are, and several calls share one request type.
    - SERVICE_SUFFIX
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - RPC_REQUEST_RESPONSE_UNIQUE
