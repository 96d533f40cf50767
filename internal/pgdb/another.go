package pgdb

// Config returns a copy of the DB's settings, from which the caller can open another connection.
func (db *DB) Config() *Config { return db.config.Copy() }
