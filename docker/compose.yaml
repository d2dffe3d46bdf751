# A server that retrains, its helper or key holder, and three devices to try it with.
# See docs/guide/deployment.md.
name: veilrec

x-party: &party
  init: true
  restart: unless-stopped
  # The owner of the parties' folders, which nobody else can read.
  user: ${VEILREC_USER:-10001:10001}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck: &health
    test: [CMD, veilrec, deploy, health, .]
    interval: 30s
    timeout: 20s
    start_period: 60s

x-device: &device
  <<: *party
  build: { context: .., dockerfile: docker/Dockerfile, target: client }
  profiles: [devices]
  # A device that has withdrawn stays stopped.
  restart: on-failure
  command: client . --server server:8700
  networks: [devices]
  depends_on:
    server: { condition: service_healthy }

services:
  server:
    <<: *party
    build: { context: .., dockerfile: docker/Dockerfile, target: server }
    command: server . --out runs --every ${VEILREC_EVERY_DAYS:-30} ${VEILREC_OPTIONS:-} --listen 0.0.0.0:8700
    healthcheck:
      <<: *health
      test: [CMD, veilrec, deploy, health, ., --listen, "127.0.0.1:8700"]
    ports: ["${VEILREC_PUBLISH:-8700}:8700"]
    networks: [devices, aggregators]
    volumes: ["${VEILREC_FEDERATION:?set it to the folder that init made}/server:/party"]

  helper:
    <<: *party
    profiles: [shares]
    build: { context: .., dockerfile: docker/Dockerfile, target: helper }
    networks: [aggregators]
    volumes: ["${VEILREC_FEDERATION}/helper:/party"]

  key-holder:
    <<: *party
    profiles: [ckks]
    build: { context: .., dockerfile: docker/Dockerfile, target: key-holder }
    networks: [aggregators]
    volumes: ["${VEILREC_FEDERATION}/key-holder:/party"]

  device-1:
    <<: *device
    volumes: ["${VEILREC_FEDERATION}/device-1:/party"]

  device-2:
    <<: *device
    volumes: ["${VEILREC_FEDERATION}/device-2:/party"]

  device-3:
    <<: *device
    volumes: ["${VEILREC_FEDERATION}/device-3:/party"]

networks:
  devices: {}
  aggregators: { internal: true }
