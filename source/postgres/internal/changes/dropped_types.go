package changes

import (
	"context"
	"errors"
	"maps"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/relay/relay/source/postgres/internal/pgoutput"
)

// firstDroppableType is the lowest OID of a type that is not built in.
const firstDroppableType = 10_000

// StoredType is how a type's values are read. A checkpoint keeps it, since the type may be dropped before its changes are read.
type StoredType struct {
	Base      uint32 `json:"base"`
	Delimiter byte   `json:"delimiter,omitempty"`
	Name      string `json:"name"`
	Modifier  int32  `json:"modifier"`
}

// StoredTypes has types by OID.
type StoredTypes map[uint32]StoredType

// WithTypes returns a copy of stored that also has those of the types that are not built in. Types must have resolved them.
func (c *Catalog) WithTypes(stored StoredTypes, oids []uint32) StoredTypes {
	all := StoredTypes{}
	maps.Copy(all, stored)
	for _, oid := range oids {
		if found := c.types[oid]; oid >= firstDroppableType && found.Base != 0 {
			all[oid] = StoredType{Base: found.Base, Delimiter: found.Delimiter, Name: found.detail.TypeName, Modifier: found.detail.Modifier}
		}
	}
	return all
}

// PastTypes is Types for the columns of a Relation message. It takes a type
// that has been dropped from stored, or else from the name that the stream gave for it.
func (c *Catalog) PastTypes(ctx context.Context, oids []uint32, stored StoredTypes, names map[uint32]pgoutput.TypeName) ([]Type, error) {
	for _, oid := range oids {
		if known, isStored := stored[oid]; isStored {
			if c.types == nil {
				c.types = map[uint32]resolvedType{}
			}
			c.types[oid] = resolvedType{Type{Base: known.Base, Delimiter: known.Delimiter}, Detail{TypeName: known.Name, Modifier: known.Modifier}}
		}
	}
	types, err := c.Types(ctx, oids)
	for i := range types {
		if name, named := names[oids[i]]; named && types[i].Base == 0 {
			found, err := c.typeNamed(ctx, name)
			if err != nil {
				return nil, err
			}
			c.types[oids[i]], types[i] = found, found.Type
		}
	}
	return types, err
}

// typeNamed looks up only built-in types. Any other name may belong to a different type today.
func (c *Catalog) typeNamed(ctx context.Context, name pgoutput.TypeName) (resolvedType, error) {
	if name.Schema == "" {
		var oid uint32
		err := c.DB.Do(ctx, c.Timeout, func(ctx context.Context, conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT oid FROM pg_type WHERE typnamespace = 'pg_catalog'::regnamespace AND typname = $1", name.Name).Scan(&oid)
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
	found := resolvedType{Type{Base: name.OID}, Detail{TypeName: element, Modifier: -1}}
	if isArray {
		found.Delimiter = ','
	}
	return found, nil
}
