listen: 127.0.0.1:0
node: gateway-1
managed_keys: true
audit:
  database: ${LOG}
  seal_key: ${SEAL_KEY}
routing: {retries: 0, cooldown: 0}

teams:
  - name: research
    budget: {day: 1}
  - name: helpdesk
    per_user: {budget: {day: 1}}

keys:
  - {name: ops, key: sk-ops, roles: [admin]}
  - {name: app, key: sk-app}
  - {name: support, key: sk-support, team: helpdesk, user_header: X-User}
  - {name: discreet, key: sk-discreet, bodies: false}
  - {name: spender, key: sk-spender, budget: {day: 1}}
  - {name: lab, key: sk-lab, team: research}
  - {name: Zürich, key: sk-zurich}

guards:
  - {name: addresses, detect: [email], action: record}
  - {name: plans, pattern: 'PLAN-\d+', action: keep_private}
  - {name: projects, pattern: 'PROJ-\d+', action: block}

upstreams:
  - name: box
    type: openai
    url: ${BOX}/v1
    private: true
    models: {chat: small, embed: vectors}
  - name: cloud
    type: openai
    url: ${CLOUD}/v1
    models:
      # One scripted answer costs 1.6 at this price, which spends any of the budgets.
      chat: {name: large, price: {input: 100000, output: 200000}}
      paid: {name: large, price: {input: 100000, output: 200000}}
