//! The functions of libm that the compiler's own support library lacks, from Zig's standard library.
const math = @import("std").math;

/// Exports `function` for double, and for float by way of double.
fn exportUnary(comptime name: []const u8, comptime function: anytype) void {
    const forms = struct {
        fn double(x: f64) callconv(.c) f64 {
            return function(x);
        }
        fn single(x: f32) callconv(.c) f32 {
            return @floatCast(double(x));
        }
    };
    @export(&forms.double, .{ .name = name, .linkage = .weak });
    @export(&forms.single, .{ .name = name ++ "f", .linkage = .weak });
}

fn exportBinary(comptime name: []const u8, comptime function: anytype) void {
    const forms = struct {
        fn double(a: f64, b: f64) callconv(.c) f64 {
            return function(a, b);
        }
        fn single(a: f32, b: f32) callconv(.c) f32 {
            return @floatCast(double(a, b));
        }
    };
    @export(&forms.double, .{ .name = name, .linkage = .weak });
    @export(&forms.single, .{ .name = name ++ "f", .linkage = .weak });
}

fn pow(base: f64, exponent: f64) f64 {
    return math.pow(f64, base, exponent);
}

fn exp10(x: f64) f64 {
    return pow(10, x);
}

/// Adding 2^52 leaves no fraction bits, and the addition rounds ties to even.
fn rint(x: f64) f64 {
    const size = @abs(x);
    return if (size < 0x1p52) math.copysign(size + 0x1p52 - 0x1p52, x) else x;
}

comptime {
    for (.{ "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "log1p", "expm1" }) |name| {
        exportUnary(name, @field(math, name));
    }
    exportUnary("rint", rint);
    exportUnary("exp10", exp10);
    exportBinary("pow", pow);
    exportBinary("atan2", math.atan2);
    exportBinary("hypot", math.hypot);
}
