package changes

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/relay/relay"
	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

const (
	// firstDroppableType is the lowest OID of a type that is not built in.
	firstDroppableType = 10_000
	moneyOID           = 790
)

// kinds has the built-in types that are more than text. Their values must be printed under the settings that pgdb gives every connection.
var kinds = map[uint32]relay.Kind{
	pgtype.BoolOID: relay.KindBool, pgtype.OIDOID: relay.KindObjectID, pgtype.UUIDOID: relay.KindUUID,
	pgtype.Int2OID: relay.KindInt16, pgtype.Int4OID: relay.KindInt32, pgtype.Int8OID: relay.KindInt64,
	pgtype.Float4OID: relay.KindFloat32, pgtype.Float8OID: relay.KindFloat64,
	pgtype.NumericOID: relay.KindDecimal, moneyOID: relay.KindMoney,
	pgtype.ByteaOID: relay.KindBytes, pgtype.BitOID: relay.KindBits, pgtype.VarbitOID: relay.KindBits,
	pgtype.JSONOID: relay.KindJSON, pgtype.JSONBOID: relay.KindJSON, pgtype.PointOID: relay.KindPoint,
	pgtype.DateOID: relay.KindDate, pgtype.TimeOID: relay.KindTime, pgtype.TimetzOID: relay.KindTimeTZ,
	pgtype.TimestampOID: relay.KindTimestamp, pgtype.TimestamptzOID: relay.KindTimestampTZ, pgtype.IntervalOID: relay.KindInterval,
}

// StoredType is a type as the catalog resolves it. A checkpoint keeps it, since the type may be dropped before its changes are read.
type StoredType struct {
	// Base is the type's OID, seen through domains, or that of its elements.
	Base uint32 `json:"base"`
	// Delimiter is zero unless the type is an array.
	Delimiter byte `json:"delimiter,omitempty"`
	// Name is that of Base, by which an extension's type is known.
	Name string `json:"name"`
	// Modifier is a domain's length or precision as Postgres encodes it, or -1.
	Modifier int32 `json:"modifier"`
}

// StoredTypes has types by OID.
type StoredTypes map[uint32]StoredType

// ColumnType takes a type that Types has just resolved, and a column's modifier. The values of a type that has been dropped are text.
func (c *Catalog) ColumnType(oid uint32, modifier int32) relay.ColumnType {
	resolved := c.types[oid]
	modifier = max(resolved.Modifier, modifier) // A column of a domain has no modifier of its own.
	result := relay.ColumnType{Kind: kinds[resolved.Base], Delimiter: resolved.Delimiter, Precision: -1, Scale: -1, Native: resolved.Base}
	if result.Kind == relay.KindText && resolved.Name == "hstore" {
		result.Kind = relay.KindMap
	}
	if modifier < 0 {
		return result
	}
	switch result.Kind {
	case relay.KindDecimal:
		const header = 4
		result.Precision = (modifier - header) >> 16
		result.Scale = (modifier - header) & 0x7ff // A scale of -1 becomes 2047, which is also how Debezium reads it.
	case relay.KindBits:
		result.Precision = modifier
	case relay.KindTime, relay.KindTimeTZ, relay.KindTimestamp, relay.KindTimestampTZ:
		result.Scale = modifier
	default:
	}
	return result
}

const typesSQL = `
	WITH RECURSIVE chain (asked, oid, in_array, depth, modifier) AS (
		SELECT oid, oid, false, 0, -1 FROM pg_type WHERE oid = ANY ($1::oid[])
		UNION ALL
		SELECT asked, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, in_array OR typtype <> 'd', depth + 1,
			greatest(modifier, typtypmod)
		FROM chain JOIN pg_type USING (oid) WHERE typtype = 'd' OR NOT in_array AND typoutput = 'array_out'::regproc)
	SELECT DISTINCT ON (asked) asked, oid, CASE WHEN in_array THEN ascii(typdelim::text) ELSE 0 END, typname::text, modifier
	FROM chain JOIN pg_type USING (oid) ORDER BY asked, depth DESC`

// Types resolves the OIDs of column types, and returns the ColumnType of each for a column without a modifier.
func (c *Catalog) Types(ctx context.Context, oids []uint32) ([]relay.ColumnType, error) {
	const mostTypes = 100_000
	if c.types == nil || len(c.types) > mostTypes {
		c.types = StoredTypes{}
	}
	if slices.ContainsFunc(oids, func(oid uint32) bool { return c.types[oid].Base == 0 }) {
		err := c.DB.Do(ctx, c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			var asked uint32
			var found StoredType
			rows, _ := conn.Query(ctx, typesSQL, oids) // ForEachRow returns the error.
			_, err := pgx.ForEachRow(rows, []any{&asked, &found.Base, &found.Delimiter, &found.Name, &found.Modifier}, func() error {
				c.types[asked] = found
				return nil
			})
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	types := make([]relay.ColumnType, len(oids))
	for i, oid := range oids {
		types[i] = c.ColumnType(oid, -1)
	}
	return types, nil
}

// WithTypes returns a copy of stored that also has those of the types that are not built in. Types must have resolved them.
func (c *Catalog) WithTypes(stored StoredTypes, oids []uint32) StoredTypes {
	all := StoredTypes{}
	maps.Copy(all, stored)
	for _, oid := range oids {
		if found := c.types[oid]; oid >= firstDroppableType && found.Base != 0 {
			all[oid] = found
		}
	}
	return all
}

// PastTypes is Types for the columns of a Relation message. It takes a type
// that has been dropped from stored, or else from the name that the stream gave for it.
func (c *Catalog) PastTypes(
	ctx context.Context, oids []uint32, stored StoredTypes, names map[uint32]pgoutput.TypeName,
) ([]relay.ColumnType, error) {
	if c.types == nil {
		c.types = StoredTypes{}
	}
	for _, oid := range oids {
		if known, isStored := stored[oid]; isStored {
			c.types[oid] = known
		}
	}
	types, err := c.Types(ctx, oids)
	if err != nil {
		return nil, err
	}
	for i, oid := range oids {
		name, named := names[oid]
		if !named || types[i].Native != 0 {
			continue
		}
		found, err := c.typeNamed(ctx, name)
		if err != nil {
			return nil, err
		}
		c.types[oid] = found
		types[i] = c.ColumnType(oid, -1)
	}
	return types, nil
}

// typeNamed looks up only built-in types. Any other name may belong to a different type today.
func (c *Catalog) typeNamed(ctx context.Context, name pgoutput.TypeName) (StoredType, error) {
	if name.Schema == "" {
		const query = "SELECT oid FROM pg_type WHERE typnamespace = 'pg_catalog'::regnamespace AND typname = $1"
		var oid uint32
		err := c.DB.Do(ctx, c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, query, name.Name).Scan(&oid)
		})
		if err == nil {
			_, err = c.Types(ctx, []uint32{oid})
		}
		if !errors.Is(err, pgx.ErrNoRows) {
			return c.types[oid], err
		}
	}
	// Postgres names an array type after its elements, with an underscore in front.
	element, isArray := strings.CutPrefix(name.Name, "_")
	found := StoredType{Base: name.OID, Name: element, Modifier: -1}
	if isArray {
		found.Delimiter = ','
	}
	return found, nil
}
