"""Results that outlive a run: replies of servers, tokens and hashes of files."""
