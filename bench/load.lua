-- wrk's script. Arguments: a file with a body on each line, in which @NEW@ marks what must be new; a tag that no other
-- round has; the text that every whole reply holds; how many keys and end users to use in turn; and the first turn.
local threads, bodies, sent = {}, {}, 0
local tag, proof, keys, users

function setup(thread) table.insert(threads, thread) end

local function split_at_marks(body)
  local parts = {}
  for part in (body .. "@NEW@"):gmatch("(.-)@NEW@") do table.insert(parts, part) end
  return parts
end

function init(args)
  for body in io.lines(args[1]) do table.insert(bodies, split_at_marks(body)) end
  tag, proof, keys, users, sent = args[2], args[3], tonumber(args[4]), tonumber(args[5]), tonumber(args[6])
  bad = 0
end

-- The bodies are the turns of a conversation. As many conversations run as there are turns, each at a different one,
-- so the mean size of a request does not depend on how many a proxy gets through.
local function next_body()
  local conversation = sent % #bodies
  local step = math.floor(sent / #bodies) + conversation
  local mark = tag .. "-" .. conversation .. "-" .. math.floor(step / #bodies)
  return table.concat(bodies[step % #bodies + 1], mark)
end

function request()
  sent = sent + 1
  wrk.headers["Authorization"] = "Bearer sk-bench-" .. sent % keys
  if users > 0 then wrk.headers["X-User"] = "user-" .. sent % users end
  return wrk.format("POST", nil, nil, next_body())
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
