"""A connection to the payload port that sends whatever the test says."""

import socket
from urllib.parse import urlsplit

import hiredis

CLOSED = "closed"


def packed(*words):
    return hiredis.pack_command(words)


class Peer:
    def __init__(self, url, *login):
        """With a login, or the URL's, it logs in. With `None` it does not."""
        parts = urlsplit(url)
        self.socket = socket.create_connection((parts.hostname, parts.port), 15)
        self._replies = hiredis.Reader(notEnoughData=...)
        if login != (None,):
            assert self.ask("AUTH", *(login or (parts.username, parts.password))) == b"OK"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def ask(self, *words):
        self.send(packed(*words))
        return self.reply()

    def reply(self):
        """An error comes as a `str`, also inside a list, and so does the connection's end."""
        while (reply := self._replies.gets()) is ...:
            try:
                data = self.socket.recv(2**20)
            except ConnectionResetError:
                data = b""
            if not data:
                return CLOSED
            self._replies.feed(data)
        return _plain(reply)


def _plain(reply):
    if isinstance(reply, list):
        return [_plain(each) for each in reply]
    return str(reply) if isinstance(reply, hiredis.ReplyError) else reply
