package relay

import "time"

// The Type of an event that a source captured from a table.
const (
	ChangeInsert   = "insert"
	ChangeUpdate   = "update"
	ChangeDelete   = "delete"
	ChangeTruncate = "truncate"
	// ChangeSnapshot is a row as a query read it.
	ChangeSnapshot = "snapshot"
	// ChangeTombstone follows a delete, and tells a compacted topic to drop the row's key; see ChangeOptions.
	ChangeTombstone = "tombstone"
)

// ChangeOptions say in which form a source of row changes returns them. With the zero
// value, each event has a JSON payload with "before" and "after", and no Change.
type ChangeOptions struct {
	// Typed asks for a Change in place of the payload, and for a tombstone after each delete of a
	// row that has a key. Every other event keeps its id, its sequence and its mark.
	Typed bool
	// Pipeline is the ChangeSource.Name, unless the source's config has one.
	Pipeline string
}

// Change is what happened to one row, with each value still typed. The event's Type says which operation it was.
// A Change holds no column that the config excludes. Parked events store it as JSON.
type Change struct {
	// Table is shared by many changes.
	Table *Table `json:"table"`
	// Key has a value for each of Table.Key. It is nil for a truncate, and for a table without a key.
	Key Row `json:"key,omitempty"`
	// OtherKey is set when an update changed the key. That becomes a delete, which has the new key here, and an insert, which has the old.
	OtherKey Row `json:"other_key,omitempty"`
	// Before and After have a value for each of Table.Columns. A row that does not exist or is not known is nil.
	Before Row `json:"before,omitzero"`
	After  Row `json:"after,omitzero"`
	// KeyOnly is set if the database logged only Before's key, so that a NULL in another column means nothing.
	KeyOnly bool         `json:"key_only,omitempty"`
	Source  ChangeSource `json:"source"`
	// ReadAt is when relay read the change. A format that shows a time of processing uses it, so that a retry sends the same bytes.
	ReadAt time.Time `json:"read_at"`
}

// ChangeSource says where a change comes from.
type ChangeSource struct {
	// Connector is Debezium's name for the kind of database, such as "postgresql".
	Connector string `json:"connector"`
	// Name is the logical name of the source, which Debezium calls topic.prefix.
	Name     string `json:"name"`
	Database string `json:"database"`
	// Commit is the log position of the transaction's commit, and Record that of the change itself.
	Commit      uint64 `json:"commit"`
	Record      uint64 `json:"record"`
	Transaction uint64 `json:"transaction"`
}

// Table is the schema of a table at the time of a change.
type Table struct {
	Schema  string   `json:"schema"`
	Name    string   `json:"name"`
	Columns []Column `json:"columns"`
	// Key has the key's columns, in the order of their index.
	Key []Column `json:"key,omitempty"`
}

// Column is a column of a Table.
type Column struct {
	Name    string     `json:"name"`
	Type    ColumnType `json:"type"`
	NotNull bool       `json:"not_null,omitempty"`
}

// ColumnType says how to read the text of a column's values.
type ColumnType struct {
	// Kind is that of the elements if the type is an array.
	Kind Kind `json:"kind"`
	// Delimiter is zero unless the type is an array, whose text is like {1,NULL,"a \"b\""} with this byte between the elements.
	Delimiter byte `json:"delimiter,omitempty"`
	// Precision is the number of digits of a KindDecimal or the length of a KindBits. Scale is the number of digits
	// after the point in a KindDecimal, a time or a timestamp. Each is -1 if the column does not declare it.
	Precision int32 `json:"precision"`
	Scale     int32 `json:"scale"`
	// Native is the database's own number for the type, such as an OID. Only the source interprets it.
	Native uint32 `json:"native,omitempty"`
}

// Kind is a family of column types, whose values have one text form in every source.
type Kind uint8

// Parked events store these numbers, so add a new kind only at the end.
const (
	KindText        Kind = iota // any text; also every type that has no other kind
	KindBool                    // t or f
	KindInt16                   // -12
	KindInt32                   // -12
	KindInt64                   // -12
	KindObjectID                // 12; an unsigned 32-bit identifier, not a quantity
	KindFloat32                 // 1.5e+10, NaN, Infinity or -Infinity
	KindFloat64                 // as KindFloat32
	KindDecimal                 // -123.450, NaN, Infinity or -Infinity
	KindMoney                   // -$1,000.00, with any locale's signs
	KindBytes                   // \x00ff
	KindBits                    // 0101
	KindJSON                    // a JSON value
	KindUUID                    // a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11
	KindDate                    // 2026-03-01, perhaps followed by " BC"; or infinity or -infinity
	KindTime                    // 12:34:56.78
	KindTimeTZ                  // 12:34:56.78+02
	KindTimestamp               // 2026-03-01 12:34:56.78, with the variants of KindDate
	KindTimestampTZ             // 2026-03-01 12:34:56.78+00, always in UTC, with the variants of KindDate
	KindInterval                // -1 years -2 mons +3 days -04:05:06.789
	KindPoint                   // (1.5,2)
	KindMap                     // "a"=>"1", "b"=>NULL
)

// Row has a value for each column of a list.
type Row []Value

// Value is one column of a row.
type Value struct {
	State ValueState `json:"state"`
	// Text is the value in the form of its column's Kind, if the State is ValueText.
	Text []byte `json:"text,omitzero"`
	// Size is the length of a ValueOmitted.
	Size int `json:"size,omitempty"`
}

// ValueState says what is known of a column's value.
type ValueState byte

const (
	// ValueNull is SQL's NULL.
	ValueNull ValueState = 'n'
	// ValueText is a value that is known.
	ValueText ValueState = 't'
	// ValueUnchanged is a large value that an update did not touch, and that the database did not log.
	ValueUnchanged ValueState = 'u'
	// ValueOmitted is a value that was too large to load. A change that needs it becomes a stub.
	ValueOmitted ValueState = 'x'
)

// size estimates the bytes of the change in a format that names each column, and describes the source.
func (c *Change) size() int {
	const perChange, perValue = 400, 8
	size := perChange
	for _, row := range [...]Row{c.Before, c.After} {
		for i, value := range row {
			size += len(c.Table.Columns[i].Name) + len(value.Text) + perValue
		}
	}
	return size
}

// overhead estimates the memory that the change takes beyond its size.
func (c *Change) overhead() int {
	const perValue = 40
	return perValue * (len(c.Key) + len(c.OtherKey) + len(c.Before) + len(c.After))
}
