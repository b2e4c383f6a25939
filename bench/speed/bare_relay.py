"""The least that a proxy in Python can do: uvicorn and aiohttp pass each body on, and nothing reads it."""

import sys

import aiohttp
import uvicorn
import uvloop

NOT_PASSED = (b"connection", b"content-length", b"host", b"transfer-encoding")


def passed(headers):
    return [header for header in headers if header[0].lower() not in NOT_PASSED]


async def main(port, origin):
    async def app(scope, receive, send):
        events = [await receive()]
        while events[-1].get("more_body"):
            events.append(await receive())
        body = b"".join(event.get("body", b"") for event in events)
        headers = {name.decode(): value.decode() for name, value in passed(scope["headers"])}
        async with client.post(scope["path"], data=body, headers=headers) as answer:
            await send({"type": "http.response.start", "status": answer.status, "headers": passed(answer.raw_headers)})
            while data := await answer.content.readany():
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})

    connector, no_cookies = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(origin, connector=connector, cookie_jar=no_cookies) as client:
        await uvicorn.Server(uvicorn.Config(app, port=port, lifespan="off", log_level="warning")).serve()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2]))
