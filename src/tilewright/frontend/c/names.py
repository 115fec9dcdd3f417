"""Gives the names in a region their meanings: arrays, sizes, constants, loop variables and other scalars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tilewright.core import scalar
from tilewright.core.affine import Affine, affine, var
from tilewright.core.dtypes import DType
from tilewright.core.names import identifier
from tilewright.core.scalar import Expr, Load
from tilewright.frontend.c.clang import Syntax, Unsupported, bare, descendants, parts
from tilewright.frontend.c.regions import Region, assigned
from tilewright.frontend.c.types import CType, type_of
from tilewright.frontend.c.values import Polynomial, Value, constant, converted
from tilewright.frontend.c.variables import INT, LONG_SIZE, Findings, Need, Place, Pointer, Touch, Variable, namer


class Names:
    """The state of one translation of a region."""

    def __init__(self, region: Region, findings: Findings) -> None:
        self.region, self.source, self.findings = region, region.source, findings
        self.place, self.fresh = Place(), namer()
        self.changed = assigned(*region.statements) | region.declared
        self.variables: dict[str, Variable] = {}
        """The variables that the region names, by id."""
        self.scalars: dict[str, Variable] = {}
        """The scalars that it only reads, by their names in the tree."""
        self.known: dict[str, Value | Pointer] = {}
        """The present values of variables that it changes, where they are polynomials."""
        self.touches: list[Touch] = []
        self.needs: list[Need] = []
        self.assumed: dict[str, None] = {}
        """The conditions, in C, under which the constants and types of this build are those of another."""
        self.helpers: dict[str, Syntax] = {}
        self.arguments: Mapping[str, Value] = {}
        """The parameters and variables of the helper function that is being written out."""
        self.calls: tuple[str, ...] = ()
        self.work = 0
        self.bounds: list[Affine] = []
        self._loops: dict[str, list[str]] = {}
        self._macros = {(x.file, x.line): x for x in self.source.macros_at(region.line).values()}
        references = (x["referencedDecl"] for x in descendants(*region.statements) if "referencedDecl" in x)
        outer = {
            x["id"]: x["name"] for x in references if x["kind"].endswith("VarDecl") and x["id"] not in region.declared
        }
        self.labels = {key: self.fresh(name.replace("$", "_")) for key, name in outer.items()}
        for key in (key for key in outer if key in self.changed):
            if (
                (first := region.first_value(key)) is not None
                and (kind := self.variable(key).type).dtype.is_integer
                and not kind.extents
            ):
                self.known[key] = converted(constant(first, DType.I32), kind.dtype)

    @property
    def loop_names(self) -> set[str]:
        return {loop.name for loop in self.place.loops}

    def type(self, node: Syntax, key: str = "type") -> CType:
        found = type_of(node, self.source, key)
        if found.spelled == "char":
            self.assumed[f"(char)-1 {'<' if found.dtype.is_signed else '>'} 0"] = None
        if found.spelled in ("long", "unsigned long"):
            self.assumed["sizeof(long) == 8"] = None
        return found

    def dtype(self, node: Syntax, key: str = "type") -> DType:
        if (found := self.type(node, key)).extents:
            raise Unsupported(node, "a pointer is used as a value", "Use it only with subscripts.")
        return found.dtype

    def variable(self, key: str) -> Variable:
        if key not in self.variables:
            declaration = self.source.declarations[key]
            kind = self.type(declaration)
            name = self.labels.get(key) or (self.fresh(declaration["name"]) if kind.extents else declaration["name"])
            self.variables[key] = Variable(name, declaration["name"], kind, declaration)
        return self.variables[key]

    def loop_name(self, text: str) -> str:
        """Loops that follow each other may share a name, which nothing else then gets."""
        names = self._loops.setdefault(text, [])
        if set(names) <= self.loop_names:
            names.append(self.fresh(identifier(text)))
        return next(name for name in names if name not in self.loop_names)

    def slot(self, key: str) -> Load:
        """The local scalar that stands for a variable which the region changes."""
        variable = self.variable(key)
        return Load(f"{variable.text}:{list(self.variables).index(key)}", (), variable.type.dtype)

    def read(self, node: Syntax) -> Value:
        key = node["referencedDecl"]["id"]
        if key in self.arguments:
            return self.arguments[key]
        if "value" in (declaration := self.source.declarations[key]):
            self.assumed[f"{declaration['name']} == {declaration['value']}"] = None
            return constant(declaration["value"], self.dtype(node))
        if self.calls:
            raise Unsupported(
                node, f"a helper function reads the global {declaration['name']}", "Pass it as an argument."
            )
        variable, dtype = self.variable(key), self.dtype(node)
        if key in self.changed:
            known = self.known.get(key)
            return known if isinstance(known, Value) else Value(self.slot(key))
        if variable.text in self.findings.pins:
            return constant(self.findings.pins[variable.text], dtype)
        first = bare(parts(declaration)[0]) if "init" in declaration else {}
        if variable.type.is_const and first.get("kind") == "IntegerLiteral" and int(first["value"]) < LONG_SIZE:
            self.assumed[f"{variable.text} == {first['value']}"] = None
            return constant(int(first["value"]), dtype)
        return self._scalar(variable)

    def _scalar(self, variable: Variable) -> Value:
        self.scalars[variable.name], dtype = variable, variable.type.dtype
        return Value(Load(variable.name, (), dtype), Polynomial.of(var(variable.name)) if dtype.is_integer else None)

    def macro_of(self, node: Syntax) -> str:
        """The name of the macro, if the node is a number that is the whole of one."""
        spelled = node["range"]["begin"].get("spellingLoc", {})
        macro = self._macros.get((spelled.get("file"), spelled.get("line")))
        is_whole = macro and not macro.takes_arguments and (macro.body or "").strip("( )") == str(node["value"])
        return macro.name if macro and is_whole and node["type"]["qualType"] == "int" else ""

    def macro_size(self, node: Syntax) -> Value | None:
        if (name := self.macro_of(node)) not in self.findings.macros:
            return None
        known = next((x for x in self.scalars.values() if x.text == name), None)
        return self._scalar(
            known or Variable(self.fresh(identifier(name).lower()), name, INT, typical=int(node["value"]))
        )

    def want_constant(self, index: Polynomial) -> None:
        """The next translation takes the macros in `index` as constants."""
        self.findings.macros -= {self.scalars[name].text for name in index.variables & self.scalars.keys()}

    def as_affine(self, index: Polynomial) -> Affine | None:
        """A product of sizes counts as one more size."""
        result = Affine()
        for monomial, c in index.terms:
            if len(monomial) < 2:
                result += affine(monomial[0] if monomial else 1) * c
                continue
            if not all(atom in self.scalars for atom in monomial):
                return None
            factors = tuple(map(str, monomial))
            product = next((x for x in self.scalars.values() if x.factors == factors), None)
            product = product or Variable(self.fresh("_".join(factors)), "", INT, factors=factors)
            self.scalars[product.name] = product
            result += var(product.name) * c
        return result

    def rely_on(self, needs: Iterable[Polynomial], node: Syntax) -> None:
        what = "an index wraps around, or a negative one is divided"
        self.needs += [Need(x, self.place, node, what) for need in needs if (x := self.as_affine(need)) is not None]

    def pointer_named(self, node: Syntax) -> Pointer:
        key = node["referencedDecl"]["id"]
        if isinstance(known := self.known.get(key), Pointer):
            return known
        if key not in self.source.declarations or self.calls:
            raise Unsupported(node, f"{node['referencedDecl']['name']} cannot be used as an array here")
        array = self.variable(key)
        if array.type.is_pointer and key in self.changed:
            remedy = "Set it from the loop variables in each iteration, or use subscripts."
            raise Unsupported(node, f"the pointer {array.text} moves from one iteration to the next", remedy)
        return Pointer(array, (constant(0, DType.I32),))

    def element(self, pointer: Pointer, node: Syntax, is_write: bool) -> Load:
        array, subscripts = pointer.array, pointer.subscripts
        self.rely_on((need for value in subscripts if value.index is not None for need in value.needs), node)
        rows, flat = self.findings.rows.get(array.name), subscripts[0].index
        if rows and flat is not None and (flat, self.place) in rows.indices:
            indices: tuple[Affine | Expr, ...] = rows.indices[flat, self.place]
        else:
            indices = tuple(map(self._subscript, subscripts))
        self.touches.append(Touch(array, subscripts, indices, is_write, self.place, node))
        return Load(array.name, indices, array.type.dtype)

    def _subscript(self, value: Value) -> Affine | Expr:
        if value.index is None:
            return scalar.cast(value.expr, DType.I64)
        return value.index.expr if (index := self.as_affine(value.index)) is None else index
