apiVersion: 1
providers:
  - name: Radixmesh
    folder: Radixmesh
    type: file
    options:
      path: /etc/grafana/dashboards
