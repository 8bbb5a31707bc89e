# Only `upstreams` is required, and the other top-level values here are the defaults.
# docs/reference/configuration.md explains each setting. `gateway check` validates a file.

listen: 127.0.0.1:4000
reuse_port: false           # true lets several gateways listen on one port
node: null                  # this gateway's name in the log; by default the host name
allow_anonymous: false      # true lets a gateway without keys listen beyond loopback, or sit behind a proxy
cors_origins: []            # web pages that may call the gateway, such as https://chat.example.com
trusted_proxies: []         # addresses or networks whose X-Forwarded-For is believed
log_format: text            # or json

limits:
  max_body_mb: 32
  max_queue: 1000
  max_messages: 20000
  max_tools: 2000
  max_buffered_mb: 256      # all request bodies at once
  max_file_mb: 200          # one upload for a batch
  max_stored_mb: 1000       # each key's or person's files
  max_total_stored_mb: 10000  # everyone's
  max_connections: null     # by default, from the limit on open files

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
  resume: same_model        # which upstreams may finish a broken stream; or never, or any
  fallbacks: {}             # such as {chat: [big]}
  splits: {}                # such as {chat: {chat: 90, big: 10}}

responses:
  store: true               # clients of the Responses API can refer to earlier responses

audit:
  database: gateway.db      # or a postgresql:// URL
  bodies: true              # false keeps no prompt or reply text
  sync: normal              # survives a crash of the gateway; full also survives a power cut
  on_failure: refuse        # or serve: answer even when the record cannot be written
  search_index: true        # false saves CPU time and disk, and searches then read the whole log
  keep_days: null
  keep_bodies_days: null
  # seal_key: ${SEAL_KEY}   # 32 characters or more: `gateway verify` then finds any change to the log

managed_keys: false         # true: keys can also be made while it runs, with `gateway key add NAME`

# Without that or `keys`, there is no authentication. `gateway key new NAME` prints an entry with only a hash.
keys:
  - name: admin
    key: ${ADMIN_KEY}
    roles: [admin]

  - name: support
    key: ${SUPPORT_KEY}
    allow: ["chat*"]
    private_only: true      # never sent to an upstream that is not private, on any fallback
    priority: high          # in the queue; or normal, or low
    max_concurrency: 8
    requests_per_minute: 120
    budget: {day: 5, month: 50}
    user_header: X-OpenWebUI-User-Id
    # cache: {seconds: 3600}  # answers an identical request from the log

# A key with `team: research` is also held to that team's rules: see docs/guides/teams.md.
# teams:
#   - name: research
#     budget: {month: 500}

# Single sign-on, with roles and personal keys: see docs/guides/people.md.
# sso:
#   issuer: https://login.example.com
#   client_id: gateway
#   client_secret: ${SSO_SECRET}
#   public_url: https://gateway.example.com
#   groups: {research: {team: research}, security: {roles: [auditor]}}

# Guards act on what a request contains: see docs/guides/guards.md.
# guards:
#   - name: secrets
#     detect: [secrets]     # also: email, card, iban
#     action: keep_private  # answered only by a private upstream; or record, or block
#   - name: projects
#     pattern: 'PROJ-\d{4}'
#     action: block
#     mask: true            # keep matches out of the log; by default, only secrets and cards
#     keys: [support]       # by default, everyone

# Each is at /mcp/NAME, for keys with a rule such as `mcp: ["tickets/*"]`: see docs/guides/tools.md.
# mcp_servers:
#   - name: tickets
#     url: https://tickets.internal/mcp
#     headers: {Authorization: "Bearer ${TICKETS}"}
#     deny: ["delete_*"]

# alerts:                   # `gateway alert test` tries them
#   - {url: "${SLACK_WEBHOOK}", format: slack}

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
    type: openrouter        # reads OPENROUTER_API_KEY; docs/reference/providers.md lists the others
    allow: ["qwen/*"]
    deny: ["*-max"]
    # api: responses        # by default chat, until a refusal asks for Responses
    # shared_state: true    # lets every key name the files and containers in this account
    catalogue: false        # no list prices. By default, those of the provider at this address apply
    prices:                 # for the names that `allow` lets through
      "qwen/*": {input: 0.1, output: 0.4, cached_input: 0.02}
    models:
      chat:
        name: meta-llama/llama-3.1-8b-instruct
        price: {input: 0.05, output: 0.25}    # for a million tokens; these are not real prices

  # - name: vertex
  #   type: vertex
  #   url: https://aiplatform.googleapis.com/v1/projects/PROJECT/locations/global
  #   credentials: google   # or aws, azure: the machine's own identity, with the extra of that name
  #   allow: ["claude-*"]

  - name: replicate
    type: replicate         # reads REPLICATE_API_TOKEN
    models:
      big: meta/meta-llama-3-70b-instruct

  - name: this-machine
    type: llamacpp
    launch: {max_loaded: 1, ttl: 600}         # the gateway starts and stops llama-server itself
    models:
      small: {file: models/small.gguf, context_size: 4096}
