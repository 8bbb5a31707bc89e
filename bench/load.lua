-- wrk's script. Arguments: a file with the body, in which @NEW@ marks the last message; a tag that no other round
-- has; the text that every whole reply holds; how many keys and end users to use in turn; and the first turn.
local threads, sent = {}, 0
local head, tail, tag, proof, keys, users

function setup(thread) table.insert(threads, thread) end

function init(args)
  local body = io.open(args[1]):read("*a")
  local first, last = body:find("@NEW@", 1, true)
  head, tail, tag, proof, keys = body:sub(1, first - 1), body:sub(last + 1), args[2], args[3], tonumber(args[4])
  users, sent = tonumber(args[5]), tonumber(args[6])
  bad = 0
end

function request()
  sent = sent + 1
  wrk.headers["Authorization"] = "Bearer sk-bench-" .. sent % keys
  if users > 0 then wrk.headers["X-User"] = "user-" .. sent % users end
  return wrk.format("POST", nil, nil, head .. tag .. "-" .. sent .. tail)
end

function response(status, headers, body)
  if status ~= 200 or not body:find(proof, 1, true) then bad = bad + 1 end
end

function done(summary, latency)
  local errors = summary.errors.connect + summary.errors.read + summary.errors.write + summary.errors.timeout
  for _, thread in ipairs(threads) do errors = errors + thread:get("bad") end
  io.write(string.format('{"requests":%d,"errors":%d,"p50_ms":%f,"p99_ms":%f}\n',
    summary.requests, errors, latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
