# Only `upstreams` is required, and the other top-level values here are the defaults.
# docs/configuration.md explains each setting. `gateway check` validates a file.

listen: 127.0.0.1:4000
node: null                  # this gateway's name in the log; by default the host name
allow_anonymous: false      # true lets a gateway without keys listen beyond loopback, or sit behind a proxy
cors_origins: []            # web pages that may call the gateway, such as https://chat.example.com
trusted_proxies: []         # addresses or networks whose X-Forwarded-For is believed
log_format: text            # or json

limits:
  max_body_mb: 32
  max_queue: 1000

timeouts:                   # seconds
  connect: 5
  queue: 60
  first_token: 300
  idle: 120
  total: 1800
  keepalive: 15
  shutdown: 30

routing:
  retries: 1
  cooldown: 10
  fallbacks: {}             # such as {chat: [big]}

audit:
  database: gateway.db
  bodies: true              # false keeps no prompt or reply text
  sync: normal              # survives a crash of the gateway; full also survives a power cut
  on_failure: refuse        # or serve: answer even when the record cannot be written
  keep_days: null
  keep_bodies_days: null

# Without `keys` there is no authentication. `gateway key new NAME` prints an entry that holds only a hash.
keys:
  - name: admin
    key: ${ADMIN_KEY}
    roles: [admin]

  - name: support
    key: ${SUPPORT_KEY}
    allow: ["chat*"]
    private_only: true      # never sent to an upstream that is not private, on any fallback
    max_concurrency: 8
    requests_per_minute: 120
    budget: {day: 5, month: 50}
    user_header: X-OpenWebUI-User-Id

upstreams:                  # tried in this order
  - name: gpu-1
    type: llamacpp
    url: http://gpu-1.internal:8080
    private: true
    pool: gpus              # members of a pool share the load
    timeouts: {queue: 5}    # wait 5 s for a slot, then move on
    models:
      chat: llama-3.1-8b    # the name that clients use: the upstream's name

  - name: gpu-2
    type: tgi
    url: http://gpu-2.internal:8080
    private: true
    pool: gpus
    weight: 2
    timeouts: {queue: 5}
    models:
      chat:
        template: llama3
        defaults: {temperature: 0.2}

  - name: openrouter
    type: openai
    url: https://openrouter.ai/api/v1
    api_key: ${OPENROUTER_API_KEY}
    allow: ["qwen/*"]
    deny: ["*-max"]
    models:
      chat:
        name: meta-llama/llama-3.1-8b-instruct
        price: {input: 0.05, output: 0.25}    # for a million tokens; these are not real prices

  - name: replicate
    type: replicate         # reads REPLICATE_API_TOKEN
    models:
      big: meta/meta-llama-3-70b-instruct

  - name: this-machine
    type: llamacpp
    launch: {max_loaded: 1, ttl: 600}         # the gateway starts and stops llama-server itself
    models:
      small: {file: models/small.gguf, context_size: 4096}
