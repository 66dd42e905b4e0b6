module radixmesh.example

go 1.19
