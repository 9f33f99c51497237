"""The decoding engine, token draws and remasking rules."""
