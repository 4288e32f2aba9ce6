"""Earlier versions of the stored formats, converted when they are opened. No other code knows of them."""
