# Run by `npm install`. The output is not committed.
version: v2
clean: true
inputs:
  - directory: ../../protos
    paths: [../../protos/radixmesh/v1]
plugins:
  - local: protoc-gen-ts_proto
    out: src/generated
    opt:
      - forceLong=bigint
      - importSuffix=.js
      - esModuleInterop=true
      - outputJsonMethods=false
      - outputServices=grpc-js
      - useExactTypes=false
