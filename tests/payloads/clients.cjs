// node clients.cjs PACKAGE PROTOCOL URL: what a publisher does, printed as JSON.
const [name, protocol, url] = process.argv.slice(2);
const key = `ctx:${name}-${protocol}`;
const large = "é".repeat(500000);
const failure = (promise) => promise.then(() => "", (error) => error.message);

async function connect() {
  if (name.startsWith("ioredis")) {
    const Redis = require(name);
    const client = new Redis(url, { protocol: Number(protocol), lazyConnect: true });
    await client.connect();
    const send = (...words) => client.call(...words);
    const transact = async () =>
      (await client.multi().set(key, "two").get(key).exec()).map(([, reply]) => reply);
    return { client, send, transact, expiring: ["EX", 100] };
  }
  const client = require(name).createClient({ url, RESP: Number(protocol) });
  await client.connect();
  const send = (...words) => client.sendCommand(words);
  const transact = () => client.multi().set(key, "two").get(key).exec();
  return { client, send, transact, expiring: [{ EX: 100 }] };
}

connect().then(async ({ client, send, transact, expiring }) => {
  const hello = await send("HELLO");
  const said = {
    protocol: Array.isArray(hello) ? hello[hello.indexOf("proto") + 1] : hello.proto,
    pipelined: await Promise.all([
      client.set(key, "one", ...expiring), client.get(key), client.get(`${key}:absent`),
    ]),
    expires: (await client.ttl(key)) <= 100,
    transaction: await transact(),
    large: (await client.set(key, large), (await client.get(key)) === large),
    oversize: await failure(client.set(key, large.repeat(3))),
    lacking: await failure(send("KEYS", "*")),
    deleted: await client.del(key),
    quit: await client.quit(),
  };
  console.log(JSON.stringify(said));
});
