# The values with which `make manifest` renders pyflannel.yaml.
createNamespace: true
windows: {apiServer: {host: api-server.invalid}}
