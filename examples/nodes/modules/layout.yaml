# The host makes no parents by itself. Those that a node already has are left as they are.
version: 1
provides: [unit-folder]

resources:
  - {id: etc, type: directory, path: /etc}
  - {id: systemd, type: directory, path: /etc/systemd}
  - {id: units, type: directory, path: /etc/systemd/system}
  - {id: opt, type: directory, path: /opt}
