# Serve a reward over HTTP, for reward=http, OpenRLHF or any other client.
job: serve
